"""Chunks over libtorrent, one torrent each."""

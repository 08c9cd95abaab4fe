"""Unpacks layers while they arrive, and commits them as containerd's snapshots.

containerd asks for an image's config before its layers, and skips every layer whose snapshot exists. So the
mirror holds the config back while three kinds of process do the work:

- The daemon (`client`) names the layers and sends their verified bytes. It needs no privileges.
- The unpacker (`service`) talks to containerd. It decides what is missing, and commits in order.
- An extractor (`_extractor`) inflates and writes one layer, confined to a staging folder.

containerd never checks a snapshot that exists, so a wrong one would spoil every image built on it. Whatever
can't be reproduced exactly is therefore declined. The config then goes out, and containerd carries on from
the first snapshot that is missing.
"""

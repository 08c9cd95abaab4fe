"""Discovery, the peer protocol and the coordinator."""

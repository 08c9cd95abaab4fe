"""containerd: reading its settings, putting the mirror into its hosts folder, and checking both."""

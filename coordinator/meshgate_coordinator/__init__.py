"""The meshgate coordinator. Its interface is its command and its RPCs; no name here is public."""

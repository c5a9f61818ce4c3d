"""What the commands do. It is slow to import, so `commands` holds only their flags."""

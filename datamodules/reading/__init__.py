"""From files to pixels: downloads, archives, folder layouts and image decoding."""

"""Structure from motion: camera estimation for unposed photos and videos."""

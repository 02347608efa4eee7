"""How a layer stores its connectome, so that casts, loading and averaging leave it whole."""

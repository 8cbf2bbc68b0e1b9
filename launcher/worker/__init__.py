"""Inside each rank: resolve from the plugin, hook in, run the script."""

"""TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR: following and reloading tailscaled's own config file, cap-N.hujson.

The operator advertises Services and hands out auth keys by changing that file.
"""

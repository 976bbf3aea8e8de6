"""CONTAINERBOOT_WATCH: a replica takes its files from the API server, without waiting for the kubelet."""

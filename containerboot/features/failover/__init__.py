"""CONTAINERBOOT_FAILOVER: a replica leaves a Service to a sibling while only the sibling reaches its backend."""

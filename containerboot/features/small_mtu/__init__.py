"""A network whose MTU is too small for a whole tunnel packet.

tailscaled hands the kernel its UDP packets in batches (GSO). The kernel fragments a lone packet that is too large, but
refuses a whole batch of them, so small requests work and every transfer crawls.

`detect` finds such a network before tailscaled's launch. In kernel mode `feature` then keeps the rules of `plan` in
force, and has `offload` turn batching off. With no firewall, the launch gives tailscaled NO_GSO instead.
"""

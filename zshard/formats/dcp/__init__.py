"""DCP's folders, and Megatron's."""

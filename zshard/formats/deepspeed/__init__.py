"""DeepSpeed ZeRO's folders."""

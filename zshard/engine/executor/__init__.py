"""Running read and write records on the calling thread.

The NumPy code here is the reference. Where the kernel is built, it takes over whole batches of
files (`batches`), and otherwise the checksums and copies of bytes that Python fetches or stores.
"""

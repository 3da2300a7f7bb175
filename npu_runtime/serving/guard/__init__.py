"""Holds Triton's public ports, and keeps from it the requests that would crash or freeze release 24.10.

Triton itself listens on Unix sockets in a private folder. The guard checks what clients send, and copies
Triton's responses without decoding them.
"""

"""Caches below the device's: host memory, a disk, and a store that all replicas share.

A request never reads a tier itself. What it lacks is *restored* into the device's cache while it
waits, and then it hits like any other. A tier that fails therefore costs only a miss.
"""

"""The library's version. Drivers and workers refuse each other when theirs differ."""

VERSION = "0.3.1"

"""The tests in native/ need Windows CPython. Elsewhere test_wine.py runs them, under Wine."""

import sys

collect_ignore = [] if sys.platform == "win32" else ["native"]

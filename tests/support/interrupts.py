"""A pytest plugin that lets the tests of signals pass in a background job.

A shell starts such a job with SIGINT ignored, and nohup ignores SIGHUP. Every process that a test
starts inherits that.
"""

import signal


def pytest_configure():
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

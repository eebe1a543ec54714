"""What the tests of gating and routing share."""

from samples import int32


def ranked(values):
    return sorted(range(len(values)), key=lambda i: -values[i])


def choices():
    return int32([1, 0], [2, 1])


def order():
    return int32(0, 1, 2, 3)

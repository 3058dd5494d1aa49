"""The benchmark of each feature. A module's `measure()` yields the rows of one table."""

NAMES = [
    "eager_ops",
    "libtorch",
    "fashion_mnist",
    "split",
    "dagnet",
    "export",
    "tracking",
    "log_outputs",
    "offloading",
]

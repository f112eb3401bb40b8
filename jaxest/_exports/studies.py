"""Public names."""
from jaxest.core.sharding import shard

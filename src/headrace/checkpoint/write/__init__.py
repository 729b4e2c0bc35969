"""From the shards to a durable folder."""

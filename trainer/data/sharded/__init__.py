"""`ShardedStream`: a stream whose reading the ranks and their workers share."""

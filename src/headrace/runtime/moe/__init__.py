"""Expert parallelism: the token dispatcher, and the dispatch and combine stages that call it."""

"""Expert parallelism: the token dispatchers, and the dispatch and combine stages that call them."""

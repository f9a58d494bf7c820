"""The bookkeeping of the KV cache and of recurrent state: block allocation and the prefix cache."""

"""Communication between tensor-parallel and pipeline-parallel workers."""

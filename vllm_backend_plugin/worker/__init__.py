"""What runs only in a worker process. Importing it turns torch's CUDA streams into no-ops."""

import vllm.v1.worker.cpu.shm  # noqa: F401

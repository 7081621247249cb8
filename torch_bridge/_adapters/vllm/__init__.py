"""vLLM's attention backend `JAXFLASH`. Only vLLM imports it, by the path that `jaxflash_vllm` gives."""

"""transformers imports a model's code, and with it dynamo, only when the model is named."""

import deepspeed
import transformers

with deepspeed.zero.Init():
    print(transformers.LlamaForCausalLM.__name__)

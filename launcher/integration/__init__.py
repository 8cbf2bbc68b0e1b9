"""What mylaunch is for: one compile decision, which `zero.Init` and the engine both receive.

Data flows one way. Read the modules in this order:

    activate     turns the integration on, and installs the list in `patches`
    plugins      the script's TorchDynamoPlugin and DeepSpeedPlugin become inputs,
    accelerator  as do the arguments of Accelerator
    trainer      and of TrainingArguments
    session      merges the inputs, and owns the live TorchDynamoPlugin
    resolve      sets that plugin, and derives the DeepSpeed config from it
    zero_init    hands the config to `zero.Init`
    engine       hands it to the engine, and calls the other features

The rest serves those. `checks` holds a config to the installed libraries, `autos` fills what is
left open, and `script_compile` takes in a script's own `torch.compile`. `building` and
`nested_init` decide when a model is built sharded, and `compiling` surrounds each compile.
"""

"""All that is go-mlx's: its models, configs, options, results and runners, over the engine."""

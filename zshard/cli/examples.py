"""The examples that end each `--help`. A test runs them, on a run with steps 100, 200 and 300."""

EXAMPLES = {
    "zshard": """
        # a run's steps, and what one of them holds
        zshard ls run
        zshard inspect run/300
        # the model, as a folder that transformers loads
        zshard export run/300 hf --select model --rename model/=
        # a command's flags, with more examples
        zshard reshard --help
    """,
    "inspect": """
        zshard inspect run/300
        # a run's latest step, with a row for each tensor
        zshard inspect run --all
    """,
    "verify": """
        zshard verify run/300
        # every step of a run
        zshard verify run
    """,
    "stats": """
        zshard stats run/300 --select model
        # where a run first held a NaN or an infinity, and which norms grow fastest
        zshard stats run
    """,
    "diff": """
        zshard diff run/200 run/300
        # only the weights, with a row for each layer
        zshard diff run/200 run/300 --select model --exclude '*bias' --all
    """,
    "plan": """
        zshard plan run/300 --sharding tp2.toml --rank 0
        # split each tensor's first dim four ways
        zshard plan run/300 --sharding '{"mesh": {"tp": 4}, "rules": {"*": ["tp"]}}'
    """,
    "reshard": """
        zshard reshard run/300 tp2 --sharding tp2.toml
        zshard reshard run/300 tp4 --sharding '{"mesh": {"tp": 4}, "rules": {"*": ["tp"]}}'
        # without the optimizer, and in bfloat16 except for the norms
        zshard reshard run/300 small --exclude optim --dtype '*norm*=none' --dtype bfloat16
    """,
    "average": """
        zshard average run/100 run/200 run/300 -o mean --select model
        # the later step counts three times as much
        zshard average run/200 run/300 -o blend --weights 1 3
    """,
    "export": """
        zshard export run/300 hf --select model --rename model/= --file config.json
        zshard export run/300 hf-bf16 --select model --rename model/= --dtype bfloat16
    """,
    "ls": """
        zshard ls run
        # for a script, which finds the newest step under "latest"
        zshard ls run --json
    """,
    "du": """
        zshard du run
        zshard du run/200 run/300
    """,
    "cp": """
        zshard cp run/200 best
        # every finished step; run it again to add later ones
        zshard cp run backup
    """,
    "rm": """
        zshard rm run/100 run/200
    """,
    "prune": """
        # keep the newest step and the one with the least loss; look first
        zshard prune run --keep-last 1 --keep-best 1 --metric loss --dry-run
        zshard prune run --keep-last 1 --keep-best 1 --metric loss
    """,
    "salvage": """
        zshard salvage run/300 mended
    """,
}

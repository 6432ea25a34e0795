# %% [markdown]
# # Your own attack and defense, beside the built-in ones
# Run this as a script from the examples folder, or cell by cell in a notebook. It takes about a minute.

# %%
from mine import PullTogether, SteadiestHalf

import fssl

# %% One run. A plug-in is a name, or an object with its settings.
summary = fssl.run("quick", out="runs/mine", attack=PullTogether(), defense=SteadiestHalf(share=0.6))
print(f"accuracy {summary.accuracy:.0%}, attack success {summary.asr:.0%}, floor {summary.asr_floor:.0%}")

# %% A table, with a row for each attack and a column for each defense. For figures to rely on, take "demo" or "cpu".
result = fssl.sweep(
    "quick",
    out="runs/compare",
    axes={"attack": ["badencoder", PullTogether()], "defense": ["fedavg", "eminspector", SteadiestHalf()]},
)
print(result)

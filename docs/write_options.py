"""Print the reference page of the options from their declarations: python docs/write_options.py > docs/options.md"""

import json
from typing import Literal, get_args, get_origin

from prism.options.calls import PromptOptions, ReplyOptions
from prism.options.declaring import Option, declared
from prism.options.documentation import descriptions, range_text
from prism.options.sampling import SamplingOptions
from prism.options.supervisor import SupervisorOptions

PAGE = """\
<!-- Written by docs/write_options.py from the declarations in prism/options. -->

# Options

This page lists the keywords of the [Python API](api.md). `None` always means the default. An unknown name or a bad
value raises `RejectedInput`, whose `option` is that name. An editor shows the same descriptions, from the types
`prism.SupervisorOptions` and `prism.CallOptions`.

## Loading a model

These are the keywords of `Supervisor`. [The commands](cli.md) take them as flags, with hyphens in place of underscores.
`supervisor.info` shows what the defaults came to. `Supervisor` also takes `progress`, a function that is called with a
`Progress` as a download or a conversion goes on.

{loading}

Other pages explain [conversion](models.md#conversion), [the caches on disk](models.md#caches),
[your own template](templates.md#your-own-template), [the GPU](gpu.md), [speculation](speculation.md) and
[the accuracy of the 8-bit KV cache](performance.md#accuracy).

## Sampling

Every call that generates takes these. If the model's file has defaults of its own, they come before those shown here,
and `supervisor.info.sampling` has the result. The penalties apply first, and then the temperature, `top_k`, `top_p` and
`min_p`.

{sampling}

## Calls

Every call that generates also takes these. [Agents](agents.md) explains tools, reasoning, structured output and
log-probabilities.

{reply}

The following options change how a prompt becomes tokens, so `tokenize` and `count_tokens` take them too.
[Templates](templates.md#continuing-a-message) explains how a message is continued.

{prompt}
"""


def limits(option: Option) -> str:
    """The values that an option may have, where its type or its bounds say."""
    if get_origin(option.kept_as) is Literal:
        return ", ".join(f'`"{choice}"`' for choice in get_args(option.kept_as))
    if not option.limits:
        return ""
    if option.limits.max_length:
        return f"at most {option.limits.max_length} characters"
    return range_text(option.limits)


def table(options: type) -> str:
    """A row for each option of a `TypedDict`."""
    described = descriptions(options)
    rows = ["| Option | Default | Values | Meaning |", "|---|---|---|---|"]
    for name, option in declared(options).items():
        if option.default in (None, [], {}):
            default = ""
        elif isinstance(option.default, str):
            default = f"`{json.dumps(option.default)}`"
        else:
            default = f"`{option.default}`"
        rows.append(f"| `{name}` | {default} | {limits(option)} | {described[name]} |")
    return "\n".join(rows)


if __name__ == "__main__":
    sections = {
        "loading": SupervisorOptions,
        "sampling": SamplingOptions,
        "reply": ReplyOptions,
        "prompt": PromptOptions,
    }
    print(PAGE.format_map({name: table(options) for name, options in sections.items()}), end="")

"""Model output and what it means: the setup, the output, the reasoning, the content and the calls.

After the style, `open` says that the prompt opened the reasoning, `cut` that the token limit ended the output, and
`off` that the request had no tools.
"""

Q = '<|"|>'
CASES = [
    ("json", "Hello.\n", "", "Hello.\n", []),
    ("json", "<think>\nAdd them.\n</think>\n\nFour.", "Add them.", "Four.", []),
    ("json", "<think>\n\n</think>\n\nFour.", "", "Four.", []),
    ("tagged open", "Add them.\n</think>\n\nFour.", "Add them.", "Four.", []),
    ("tagged open cut", "First I should", "First I should", "", []),
    ("tagged open", "<think>\nHm.</think>Yes.", "Hm.", "Yes.", []),
    ("json", "Use <think> and </think> tags.", "", "Use <think> and </think> tags.", []),
    (
        "json open",
        'Try <tool_call>{"name":"ping"}</tool_call>?</think>No.',
        'Try <tool_call>{"name":"ping"}</tool_call>?',
        "No.",
        [],
    ),
    ("json cut", "1 < 2 <tool_c", "", "1 < 2 <tool_c", []),
    (
        "json",
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
        "",
        "",
        ['weather {"city": "Oslo"}'],
    ),
    (
        "json",
        '<think>Check.</think>\nOne moment.\n<tool_call>{"name":"ping","arguments":{}}</tool_call>',
        "Check.",
        "One moment.",
        ["ping {}"],
    ),
    (
        "json",
        '<tool_call>{"name":"ping"}</tool_call>\n<tool_call>{"name":"weather","arguments":{"days":2}}</tool_call>',
        "",
        "",
        ["ping {}", 'weather {"days":2}'],
    ),
    ("json", '<tool_call>{"arguments": {"days": 3}, "name": "weather"}</tool_call>', "", "", ['weather {"days": 3}']),
    (
        "json",
        '<tool_call>{"name":"save","arguments":{"text":"} </tool_call> \\"x\\""}}</tool_call>',
        "",
        "",
        ['save {"text":"} </tool_call> \\"x\\""}'],
    ),
    ("json", '<tool_call>{"name":"save","arguments":{"meta":{"a":1\n</tool_call>', "", "", ['save {"meta":{"a":1}}']),
    ("json", '<tool_call>{"name":"save","arguments":{"tags":["a"</tool_call>', "", "", ['save {"tags":["a"]}']),
    ("json cut", '<tool_call>{"name":"weather","arguments":{"city":"Os', "", "", ['weather {"city":"Os']),
    ("json cut", '<tool_call>{"name":"wea', "", '<tool_call>{"name":"wea', []),
    ("json", "<tool_call>no idea</tool_call>", "", "<tool_call>no idea</tool_call>", []),
    ("json", '<tool_call>{"name":"save","arguments":{\'force\': True}}</tool_call>', "", "", ['save {"force": true}']),
    ("json", '<tool_call>{"name":"weather","arguments":"{\\"days\\":1}"}</tool_call>', "", "", ['weather {"days":1}']),
    ("json", '<tool_call>{"name":"ping","arguments":null}</tool_call>', "", "", ["ping {}"]),
    ("json", 'A.\n<tool_call>{"name":"other"}</tool_call>\n\nB.', "", "A.\nB.", ["other {}"]),
    ("json off", '<tool_call>{"name":"ping"}</tool_call>', "", '<tool_call>{"name":"ping"}</tool_call>', []),
    (
        "tagged",
        "<tool_call>\n<function=weather>\n<parameter=city>\nTromsø\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        "",
        "",
        ['weather {"city":"Tromsø","days":3}'],
    ),
    (
        "tagged open",
        "Test it.\n</think>\n\n<tool_call>\n<function=ping>\n</function>\n</tool_call>",
        "Test it.",
        "",
        ["ping {}"],
    ),
    (
        "tagged",
        '<tool_call><function=save><parameter=text>\n  a "b"\nc\\d\n\n</parameter></function></tool_call>',
        "",
        "",
        ['save {"text":"  a \\"b\\"\\nc\\\\d\\n"}'],
    ),
    (
        "tagged",
        "<tool_call><function=save><parameter=text>True</parameter><parameter=force>True</parameter></function></tool_call>",
        "",
        "",
        ['save {"text":"True","force":true}'],
    ),
    (
        "tagged",
        "<tool_call><function=save><parameter=meta>\n{'k': [None, 'it\\'s']}\n</parameter></function></tool_call>",
        "",
        "",
        ['save {"meta":{"k": [null, "it\'s"]}}'],
    ),
    (
        "tagged",
        "<tool_call><function=save><parameter=text>\n\n</parameter></function></tool_call>",
        "",
        "",
        ['save {"text":""}'],
    ),
    (
        "tagged",
        "<tool_call><function=weather><parameter=days>\na few\n</parameter></function></tool_call>",
        "",
        "",
        ['weather {"days":"a few"}'],
    ),
    (
        "tagged",
        "<tool_call><function=ping><parameter=port>\n80\n</parameter></function></tool_call>",
        "",
        "",
        ['ping {"port":"80"}'],
    ),
    ("tagged cut", "<tool_call>\n<function=weather>\n<parameter=city>\nOs", "", "", ['weather {"city":"Os']),
    ("tagged", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo", "", "", ['weather {"city":"Oslo"}']),
    (
        "tagged",
        "Both.\n\n<tool_call><function=ping></function></tool_call>\n<tool_call><function=ping></function></tool_call>",
        "",
        "Both.",
        ["ping {}", "ping {}"],
    ),
    ("llama", '{"name": "weather", "parameters": {"city": "Lima"}}', "", "", ['weather {"city": "Lima"}']),
    ("llama", '<|python_tag|>{"type": "function", "name": "ping", "parameters": {}}', "", "", ["ping {}"]),
    (
        "llama",
        '{"name": "ping", "parameters": {}}; {"name": "save", "parameters": {"text": "a;b"}}',
        "",
        "",
        ["ping {}", 'save {"text": "a;b"}'],
    ),
    ("llama", '{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
    ("llama", 'Send {"name": "ping", "parameters": {}}', "", 'Send {"name": "ping", "parameters": {}}', []),
    ("json", '<tool_call>{"name":"ping"}}}\n</tool_call>', "", "", ["ping {}"]),
    ("json", '<tool_call>{"name":"ping"}\n<tool_call>{"name":"ping"} Done.', "", "Done.", ["ping {}", "ping {}"]),
    ("json", '<tool_call><tool_call>{"name":"ping"}', "", "<tool_call>", ["ping {}"]),
    ("json", '<tool_call>{"name":"save","arguments":{"text":"a\\', "", "", ['save {"text":"a\\\\"}']),
    ("json", "<tool_call>{'name':'save','arguments':{'a':NaN,'b':N}}", "", "", ['save {"a":NaN,"b":n}']),
    ("json cut", '<tool_call>{"name":"ping"', "", "", ["ping {"]),
    (
        "tagged",
        "<tool_call><function=weather><parameter=days></parameter></tool_call>",
        "",
        "",
        ['weather {"days":""}'],
    ),
    ("tagged cut", "<tool_call><function=save><parameter=tags>\n[Tr", "", "", ['save {"tags":[tr']),
    ("tagged", "<tool_call><function=>", "", "<tool_call><function=>", []),
    ("llama", '{"name": "ping"}; and so on', "", "; and so on", ["ping {}"]),
    ("gemma", "<|channel>thought\nAdd them.\n<channel|>Four.", "Add them.", "Four.", []),
    ("gemma", "<think>a</think>", "", "<think>a</think>", []),
    ("gemma open", "Hm.<channel|><|tool_call>call:ping{}<tool_call|>", "Hm.", "", ["ping {}"]),
    (
        "gemma",
        f"A.<|tool_call>call:weather{{city:{Q}Tromsø{Q},days:3}}<tool_call|>",
        "",
        "A.",
        ['weather {"city":"Tromsø","days":3}'],
    ),
    (
        "gemma",
        f'<|tool_call>call:save{{text:{Q}a "b",}}\n<tool_call|>{Q}}}<tool_call|>',
        "",
        "",
        ['save {"text":"a \\"b\\",}\\n<tool_call|>"}'],
    ),
    (
        "gemma",
        f"<|tool_call>call:save{{meta:{{{Q}k k{Q}:[None,true,{{}}],n:-1.5}},tags:[]}}<tool_call|>",
        "",
        "",
        ['save {"meta":{"k k":[null,true,{}],"n":-1.5},"tags":[]}'],
    ),
    (
        "gemma",
        '<|tool_call>call:weather{"city": "A\\"", days:a few}<tool_call|>',
        "",
        "",
        ['weather {"city":"A\\"","days":"a few"}'],
    ),
    (
        "gemma",
        "<|tool_call>call:save{tags:[1<tool_call|><|tool_call>call:ping{}",
        "",
        "",
        ['save {"tags":[1]}', "ping {}"],
    ),
    ("gemma cut", f"<|tool_call>call:weather{{city:{Q}Os", "", "", ['weather {"city":"Os']),
    ("gemma cut", "<|tool_call>call:wea", "", "<|tool_call>call:wea", []),
]

PING = '{"name": "ping", "arguments": {}}'
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
BLOCK = f"<tool_call>\n{PING}\n</tool_call>"
BARE = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
BOTH = ['weather {"city": "Oslo"}', "ping {}"]
TAGGED_OSLO = 'weather {"city":"Oslo"}'
NUMBERS = "[12345678901234567890123,0.12345678901234567890123,1e999]"

# Several calls in one block, or none.
CASES += [
    ("json", f"<tool_call>[{OSLO}, {PING}]</tool_call>", "", "", BOTH),
    ("json", f"A.\n<tool_call>\n[\n  {OSLO},\n  {PING},\n]\n</tool_call>\nB.", "", "A.\nB.", BOTH),
    ("json", f"<tool_call>[{OSLO}]</tool_call><tool_call>[{PING}]", "", "", BOTH),
    ("json", f"<tool_call>\n{OSLO}\n{PING}\n</tool_call>", "", "", BOTH),
    ("json", f"<tool_call>[{OSLO[:-1]}, {PING[:-1]}]</tool_call>", "", "", BOTH),
    ("json", "<tool_call>[]</tool_call>", "", "", []),
    ("json", "<tool_call>[ ]\n</tool_call>\nHello.", "", "Hello.", []),
    ("json", "<tool_call>[] is a list", "", "<tool_call>[] is a list", []),
    ("json", "<tool_call>[1, 2]</tool_call>", "", "<tool_call>[1, 2]</tool_call>", []),
    ("json", f'<tool_call>[{PING}, {{"a": 1}}]</tool_call>', "", '{"a": 1}]</tool_call>', ["ping {}"]),
    ("json", f"<tool_call>{PING} or not</tool_call>", "", "or not</tool_call>", ["ping {}"]),
    ("json cut", f'<tool_call>[{PING}, {{"name": "wea', "", '{"name": "wea', ["ping {}"]),
    ("json cut", f"<tool_call>[{PING}]</tool_c", "", "", ["ping {}"]),
    ("tagged", f"<tool_call>{BARE}\n<function=other></function></tool_call>", "", "", [TAGGED_OSLO, "other {}"]),
    ("tagged", f"<tool_call>[{OSLO}, {PING}]</tool_call>", "", "", BOTH),
]
# Calls with no opener.
CASES += [
    ("tagged", BARE, "", "", [TAGGED_OSLO]),
    ("tagged", f"Wait.\n\n{BARE}\n</tool_call>", "", "Wait.", [TAGGED_OSLO]),
    ("tagged", f"{BARE}\n{BARE}\n<tool_call>{BARE}</tool_call>", "", "", [TAGGED_OSLO] * 3),
    ("tagged", f"{BARE}\n...and then?", "", "...and then?", [TAGGED_OSLO]),
    ("tagged cut", "<function=weather>\n<parameter=city>\nOs", "", "", ['weather {"city":"Os']),
    *(
        ("tagged", text, "", text, [])
        for text in ("Use <function=ping> for it.", "<function=other></function>", "#include <functional>")
    ),
    ("json", BARE, "", BARE, []),
    ("tagged off", BARE, "", BARE, []),
]
# Reasoning that is never closed.
CASES += [
    ("json", f"<think>\nCheck.\n{BLOCK}\n", "Check.", "", ["ping {}"]),
    ("json open", f"<tool_call>{OSLO}</tool_call>\n{BLOCK}", "", "", BOTH),
    ("json open", f"Both.<tool_call>[{OSLO}, {PING}]</tool_call>", "Both.", "", BOTH),
    ("json open", f"Try {BLOCK}? Yes.\n{BLOCK}", f"Try {BLOCK}? Yes.", "", ["ping {}"]),
    ("json open", f"Use <tool_call> tags. {BLOCK}", "Use <tool_call> tags.", "", ["ping {}"]),
    ("json open", f"Try {BLOCK}\n</think>No.", f"Try {BLOCK}", "No.", []),
    ("tagged open", f"Check.\n\n<tool_call>\n{BARE}\n</tool_call>", "Check.", "", [TAGGED_OSLO]),
    ("tagged open", f"Check.\n{BARE}", "Check.", "", [TAGGED_OSLO]),
    ("gemma open", "Hm.<|tool_call>call:ping{}<tool_call|>", "Hm.", "", ["ping {}"]),
    *(
        (setup, text, text, "", [])
        for setup, text in [
            ("json open cut", f"Check. {BLOCK}"),
            ("json open off", f"Check. {BLOCK}"),
            ("json open", f"{BLOCK} would do."),
            ("json open", f"{BLOCK}\n</thi"),
            ("json open", f'{BLOCK}<tool_call>{{"name": "weather", "arguments": {{"ci'),
            ("tagged open", "<function=weather>\n<parameter=city>\nOs"),
        ]
    ),
]
# MCP's names, and numbers that a float cannot hold.
CASES += [
    (
        "json",
        f'<tool_call>{{"name":"a.b\\/c:d","arguments":{{"n":{NUMBERS}}}}}</tool_call>',
        "",
        "",
        [f'a.b/c:d {{"n":{NUMBERS}}}'],
    ),
    (
        "tagged",
        f"<tool_call><function=a.b/c:d></function><function=save><parameter=tags>{NUMBERS}</parameter></function>",
        "",
        "",
        ["a.b/c:d {}", f'save {{"tags":{NUMBERS}}}'],
    ),
    ("gemma", f"<|tool_call>call:a.b/c:d{{n:{NUMBERS}}}<tool_call|>", "", "", [f'a.b/c:d {{"n":{NUMBERS}}}']),
]

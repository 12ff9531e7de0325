CONVERSATION = [
    {"role": "user", "content": "Why do rivers bend, and how long is the Danube? Answer in two paragraphs."},
    {
        "role": "assistant",
        "content": (
            "Rivers bend because water moves faster on the outside of any small curve, where it wears the bank away, "
            "and slower on the inside, where it drops sand and gravel. Over hundreds of years the curve grows into a "
            "loop, and a flood may cut the loop off to leave a lake.\n\nThe Danube runs for about 2,850 km, from the "
            "Black Forest to the Black Sea, and passes through Vienna, Bratislava, Budapest and Belgrade."
        ),
    },
    {"role": "user", "content": "Now write a Python function that turns kilometres into miles, with a naïve test 🙂"},
    {
        "role": "assistant",
        "content": (
            "```python\ndef to_miles(kilometres: float) -> float:\n    return kilometres / 1.609344\n\n\n"
            "def test_to_miles():\n    assert round(to_miles(2850)) == 1771\n```"
        ),
    },
    {"role": "user", "content": "Thanks. What is the capital of France?"},
]

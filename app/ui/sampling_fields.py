"""The controls for sampling, which the settings and each conversation both have."""

from app.ui.fields import Field, Number, OptionalNumber, TextList

Rows = dict[str, tuple[str, str, Field]]  # a title, a hint and a control for each setting


def sampling_rows() -> Rows:
    return {
        "temperature": ("Temperature", "0 always takes the likeliest token.", Number(0, 100, 0.1)),
        "top_k": ("Top-k", "Choose among this many tokens. 0 is off.", Number(0, 10**6)),
        "top_p": ("Top-p", "Choose among tokens that add up to this share.", Number(0, 1, 0.05)),
        "min_p": ("Min-p", "Skip tokens below this share of the likeliest.", Number(0, 1, 0.01)),
        "repeat_penalty": ("Repeat penalty", "1 is off.", Number(0.01, 100, 0.05)),
        "repeat_last_n": (
            "Penalty window",
            "How many recent tokens count as repeats. -1 is all.",
            Number(-1, 2**24),
        ),
        "max_tokens": (
            "Token limit",
            "The longest that a reply may be.",
            OptionalNumber(None, "None", Number(1, 2**24), 1024),
        ),
        "seed": (
            "Seed",
            "A fixed seed gives the same reply to the same conversation.",
            OptionalNumber(None, "Random", Number(0, 2**31 - 1), 1),
        ),
        "stop": ("Stop strings", r"Parted by commas. \n is a new line.", TextList("None")),
    }

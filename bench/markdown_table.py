"""What the docs' tables share."""


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"

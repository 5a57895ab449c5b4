"""The display color of each person id."""

import colorsys


def get_person_color(person_id: int) -> tuple[int, int, int]:
    """Return bright RGB. Hue steps by the golden ratio, which separates consecutive ids."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + (person_id - 1) * 0.618034) % 1, 0.8, 1)
    return round(255 * red), round(255 * green), round(255 * blue)

"""The models whose compile time is measured. A compiler may share work between equal shapes."""

_BLOCKS = [
    shape
    for width in (24, 40, 56, 72)
    for shape in [
        (width, 4 * width),
        (4 * width, width),
        (width, 3 * width),
        (3, 3, width, width),
        (width,),
        (4 * width,),
    ]
]

LAYOUTS = {"one shape": [(2048,)] * 1000, "24 shapes": (_BLOCKS * 42)[:1000]}

"""The GNA policy: a layer reads and writes contiguous data that starts on an aligned address."""

from optimizer.memory.layout import offset_of
from optimizer.memory.views import Views


def choose_views(views: Views) -> None:
    alignment = views.memory.alignment
    for edge in views.all_edges():
        if edge.kind == "reshape":
            views.share_reshape(edge)
        elif edge.starts and offset_of(edge.starts, views.root_strides(edge.whole)) % alignment:
            views.copies[edge] = f"'{edge.part.name}' would start off a {alignment}-byte boundary"
        else:
            views.share(edge, compact=True)

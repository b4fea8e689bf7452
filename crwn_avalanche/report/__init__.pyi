from .callback import GeometryCallback as GeometryCallback
from .page import write_report as write_report
from .plugin import GeometryPlugin as GeometryPlugin

"""File name suffixes of the image and video formats that Pillow and PyAV are not used for."""

# Pillow would open many of these as TIFF, and return the embedded thumbnail.
RAW_SUFFIXES = {
    *(".3fr", ".ari", ".arq", ".arw", ".bay", ".cr2", ".cr3", ".crw", ".dcr", ".dcs", ".dng"),
    *(".drf", ".eip", ".erf", ".fff", ".gpr", ".iiq", ".k25", ".kdc", ".mdc", ".mef", ".mos"),
    *(".mrw", ".nef", ".nrw", ".orf", ".ori", ".pef", ".ptx", ".raf", ".raw", ".rw2", ".rwl"),
    *(".rwz", ".sr2", ".srf", ".srw", ".x3f"),
}
# Treated as images even without a Pillow plugin, so that they are reported as unreadable.
PLUGIN_SUFFIXES = {
    *(".avci", ".avif", ".dcm", ".exr", ".hdp", ".heic", ".heics", ".heif", ".heifs", ".hif"),
    *(".insp", ".jps", ".jxl", ".jxr", ".mpo", ".wdp"),
}
UNSUPPORTED_VIDEO_SUFFIXES = {
    *(".264", ".265", ".360", ".3g2", ".braw", ".crm", ".dav", ".dv", ".flv", ".h264", ".h265"),
    *(".hevc", ".insv", ".m2t", ".m2v", ".mjpeg", ".mjpg", ".mod", ".mxf", ".ogv", ".r3d"),
    *(".tod", ".ts", ".vob"),
}

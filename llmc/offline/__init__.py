"""Work that both compiles and runs a model, with no server: calibration, scoring, sampling text and timing."""

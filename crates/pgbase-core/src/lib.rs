//! The Source, Target and Store seams of pgbase, and the driver that joins them.

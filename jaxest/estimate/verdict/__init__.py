"""Why a fit is not a regular maximum."""

"""Every number on which the solver's steps and the verdict depend, with its reason.

Lengths are in standard errors, gains in units of log-likelihood, and logarithms are the free
coordinates of constrained parameters. So no threshold depends on the units of the data.
"""

# The certificate of a maximum
STEADY = 0.1  # the most that whitened curvature may change over the last step
NEAR = 1e-4  # a given point this close to a maximum is at it
DITHER = 1 / 30  # of the tolerance: a push that makes the curvature speak for every direction
COLLAPSE = -0.22  # eps to this power: curvature that fell by its square may be only rounding
PROBES = (0.01, 0.1, 1.0, 3.0)  # it must then fall on both sides: before overflow, or beyond noise
PROBE_FALL = 0.25  # the share of the quadratic's fall that must be seen
LOOSE = 400.0  # the variance of a logarithm that the objective hardly feels
DROWNED = 0.01  # noise times such a variance: beyond this, the noise alone could make the peak

# Rounding
ROUNDING = 8  # in spacings of the objective; sums of many rows are no more exact
QUIET = 0.03  # rounding noise can outweigh the gain of a shorter step
CLEAR = 10  # how many times a noise or a push something must be, to stand clear of it
NOISE_STEP = 1e-9  # in logarithms; so short that second differences show nothing but noise

# The trust region
ACCEPTED = 1e-4  # a step is kept if it gains this share of what was expected
POOR, GOOD = 0.25, 0.75  # below the first the region shrinks, and above the second it grows
EXACT = 0.05  # within this of the expected gain, it grows at the pace's own rate
SHRINKAGE, GROWTH = 3.0, 2.0
WIDEST = 10.0  # times the root of the objective, which no useful step much exceeds
DISTANT = 1e3  # while steps gain more, curvature says little of the top, and scales do not fade
LEAST_LOG_SCALE = 0.1  # so that a logarithm on a plateau still has a finite reach
FEW_LOGARITHMS = 4  # more than these share a longer reach, as the step is measured in all at once
WARY_LOG_STEP = 1.2  # towards a limit, short enough to meet rounding noise before it dominates
CUBIC_RATE, CUBIC_MATCH = 2**-1.5, 0.03  # how steps shrink towards a point of inflection
CUBIC_STEP, CUBIC_LEAP = 1e-2, 3.0  # once they are this short, so many of them pass it

# The trust-region subproblem
MOST_FACTORISATIONS = 30
ENOUGH_GAIN = 0.9  # of the most that the region allows
WORTH_BENDING = 1.1  # the gain that justifies a turn along the direction of least curvature
LEAST_SHIFT = 1e-4  # of its upper bound, so that bisection leaves zero

# Stopping short of a maximum
IDLE_STEPS = 8  # more steps that do not shrink are following the rounding of the gradient
STEEP = 1e3  # tolerances of slope, at which a region that has closed means an obstacle
SURPRISE = (0.25, 2.25)  # towards a limit, a step gains between these shares of what was expected
LOOSE_HEIGHT = 4 / LOOSE  # within this of a loose point, the iterate is still on its plateau

# An unbounded objective
UNRESOLVED = 0.1  # the spacing of floats is no longer negligible
GENTLE = 30.0  # a slope below this, at that spacing, is at the top of a spike and not on its side
OUTWARD = 0.1  # the slope in a logarithm that counts as a push towards its limit
FAR, FARTHEST = 40.0, 200.0  # logarithms beyond any real scale, and near the range of floats
FUNNEL_STEPS = 200  # so many steps beyond FAR are as good as reaching FARTHEST
FARTHEST_STEPS = 40  # an iteration that starts out there needs these to show its trend
FUNNEL_GAIN = 0.03  # for each unit of a logarithm; a limit is approached with less
FUNNEL_MEMORY = 0.9  # how past gains fade at each step
HUGE, OVERFLOWING = 1e30, 1e100  # values whose squares, or cubes, leave the range of floats

# Fixed points
MAP_ROUNDING = 1e5  # times the objective's own rounding: what a correct M-step may lose to its sums
LEAP_GROWTH = 4  # of the longest extrapolation, each time that it is reached
LOG_LEAP = 3.0  # a longer one in a logarithm is apt to land on a plateau

# Attempts from one start
PILOT_STRIDE, PILOT_BLOCKS = 16, 4  # a fit to every 16th block, if that leaves four, is a start
PILOT_STEPS, PILOT_TOLERANCE = 30, 1e-2
COSTLY_HESSIAN = 16  # with so many parameters a pass for the Hessian costs several for the gradient
CHORD_RATE = 0.3  # steps that shrink faster show that the pilot's curvature is near enough
PILOT_SHARE = 16  # a batch with so many times its sample's datasets can start from their estimates
PILOT_REACH = 2.0  # times the farthest of those estimates; beyond it a dataset is not like them
STEPS_FROM_PILOT = 10
SMOOTH_STREAK, SMOOTH_STEPS = 20, 60  # a plateau reached so smoothly and soon skipped no maximum
NUDGE = 0.1  # relative; moves a coordinate that never had any curvature
GAIN, TIE = 1e-6, 1e-9  # a rival end must gain the first; a maximum may even lose the second
MOST_GAINS = 2  # how often a diagnosis starts again from a higher point

# The search for the highest maximum
SEARCH_STEPS, SEARCH_TOLERANCE = 40, 1e-3  # for each start; the few that matter are then finished
SAME_OPTIMUM = 1e-3  # ends that differ by less are one optimum, or copies of it
SAME_VALUE = 1e-2  # relative; between ends that only approach a limit
AGREEING, AGREEING_SHARE = 4, 0.75  # starts that must reach the best end for the search to stop
LEEWAY = 2.0  # times the own climb's move in a value that was set; a further end is only offered
BROADER = 0.2  # in the logarithms of standard errors, between ends that are as high
CONTENDING = 10.0  # a maximum further below the fit's own is not worth finishing
RIVAL = 1.92  # half of chi-square's 95% point: the data do not rule out a maximum this much lower
SAMPLE_ROWS, SAMPLE_DATASETS = 4096, (16, 256)  # how much of a batch decides for all of it
LOOKED_AT = 4  # the fewest datasets where all starts are set, and only a warning is at stake
LINE_STEPS = (0.25, 1.0, 4.0, 32.0)  # to test concavity, in the standard errors of a single row
SAG = 0.25  # of a chord's fall; a plateau or a heavy tail lies much further below it
HESSIAN_STEPS = (0.5, -1.5, 2.0, -4.0)  # likewise, in every parameter at once

# Spurious maxima
FEW_ROWS, MINORITY = 7.0, 0.25  # effective rows that chance can line up, and at most this share
TIGHTER = 16.0  # a row's information beside that at another maximum: a quarter of the width
CHANCE_GAIN = 6.0  # what the best placed few rows gain, beyond their excess over average rows
ROW_STEP = 0.1  # for the second difference that measures a row's information
INFORMING = 0.1  # of the most information in any row

# Curved valleys
CREEPING_STEPS = 250  # Newton's method that takes more is creeping along one
VALLEY_STEPS = 60  # for each run in it, free or with a coordinate held
BACKTRACK = 0.25  # shortens a stride that failed; one this share of a free run is left to Newton
LEAST_STRIDE = 1e-5  # of a free run; ends the search for a top that noise hides
VALLEY_TOLERANCE = 1e-3  # of the usual; just off its floor, a valley has quite another curvature
OPENING = 3.0  # times the last gain; a doubled stride on an even slope gains only twice as much
VALLEY_LENGTH = 30  # free runs; only a valley so long, or a unit of a logarithm, shows a limit
VALLEY_NOISE = 1e-4  # far along one, cancellation can lower the profile by as much
DRIFTED = 0.3  # a logarithm that moves less along a whole valley is not heading for its limit
ARRIVED = 0.01  # an estimate whose last move was shorter no longer depends on the limit

# Continuation: the strengths of the penalty
RETURN_STRENGTH = 3e-2  # firm enough to draw a point back from any plateau
FADING_STRENGTHS = (1e-2, 1e-4, 1e-6, 1e-8)
FIRMER_STRENGTH = 1e-3  # for a third stop, where noise drowns it
HOLD_STRENGTH, HOLD_SLACK = 1e-2, 1e4  # holds what travels, and leaves the rest this much freer
STAGE_STEPS, BRACKET_STEPS = 400, 100
STAGE_TOLERANCE = 1e-5  # times the root of the strength, so errors stay below the path's moves
SETTLED = 0.1  # a stop counts if its last step, and the noise, are this share of the penalty's own
LEAST_DISTANCE = 1e-3  # the return's scale for a coordinate that is at zero already
PLATEAU = 1e-2  # a root of curvature, or a change, that is no response from a logarithm
PLATEAU_STEP, PLATEAU_WIDTH = 2, 100  # in logarithms: the search for a plateau's edge
RETREAT = 1024  # how many of the last steps to draw back from an edge of the support
CLOSING = 0.3  # the gap to an edge that holds the maximum shrinks by more, from stop to stop
SLIPPED, PENALTY_COST = 1e-3, 30  # a path that ends lower, beyond its penalty, found another peak
SUPREMUM_MARGIN = 0.1  # of the gain left beyond the last stop, which a noisy end may not exceed
BRACKET_FALL = (1e-7, 0.1)  # half way down each side, but beyond rounding and no lower than this
BRACKET_RUNGS = (-20, 9)  # powers of two, in standard errors under the last penalty
CAME_BACK = 0.5  # of the way to a bracket's end

# Classifying a path
PERSISTENT = 0.3  # a move that is this share of the last does not fade with the penalty
LEAST_MOVE = 1e-3
MOVE_MARGIN, LOG_MOVE_MARGIN = 3, 30  # times the strength; a logarithm's error exceeds its scale
TILTED, FAINT = 20, 1e-5  # short moves that grow so fast, under so faint a penalty, show only tilt
UNSTABLE = 0.2  # a variance that changes by this share depends on the penalty
SURGING = 0.6  # what runs off has a variance like 1 / strength, and what follows it a lower power

"""User-written models through `jx.mle` and `jx.em`, with standard errors and the verdict."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from harness import Contender, Workload

import jaxest as jx

warnings.simplefilter("ignore", jx.EstimationWarning)


class Lifetime(jx.Model):
    shape: jax.Array = jx.param(jx.positive)
    scale: jax.Array = jx.param(jx.positive)

    def log_prob(self, row):
        z = jnp.log(row["time"] / self.scale)
        hazard = jnp.log(self.shape / self.scale) + (self.shape - 1) * z
        return row["event"] * hazard - jnp.exp(self.shape * z)


class Logistic(jx.Model):
    beta: jax.Array

    def log_prob(self, row):
        eta = row["x"] @ self.beta
        return row["y"] * eta - jnp.logaddexp(0, eta)


class BetaMixture(jx.Model):
    pi: jax.Array = jx.param(jx.unit_interval)
    a: jax.Array = jx.param(jx.positive)
    b: jax.Array = jx.param(jx.positive)

    def parts(self, x):
        first = jnp.log((1 - self.pi) * self.a) + (self.a - 1) * jnp.log(x)
        return first, jnp.log(self.pi * self.b) + (self.b - 1) * jnp.log1p(-x)

    def log_prob(self, x):
        return jnp.logaddexp(*self.parts(x))

    def expected_stats(self, x):
        w = jnp.exp(self.parts(x)[1] - self.log_prob(x))
        return w, 1 - w, (1 - w) * jnp.log(x), w * jnp.log1p(-x)

    def m_step(self, stats):
        second, first, log_x, log_rest = stats
        return BetaMixture(pi=second / (first + second), a=-first / log_x, b=-second / log_rest)


def lifetimes(*shape):
    rng = np.random.default_rng(0)
    time, limit = 2 * rng.weibull(1.5, shape), rng.exponential(5, shape)
    return {"time": np.minimum(time, limit), "event": 1.0 * (time < limit)}


def by_jaxest(data, batched=False):
    fit = jx.mle(Lifetime(shape=1.0, scale=1.0), data, batched=batched, progress=False)
    assert np.all(fit.converged)
    return np.stack([*fit.params.values(), *fit.se.values()], -1)


def optimistix_fitter():
    import optimistix

    def loss(logs, data):
        shape, scale = jnp.exp(logs)
        z = jnp.log(data["time"] / scale)
        hazard = jnp.log(shape / scale) + (shape - 1) * z
        return -jnp.sum(data["event"] * hazard - jnp.exp(shape * z))

    def fit(data):
        solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
        logs = optimistix.minimise(loss, solver, jnp.zeros(2), data, throw=False).value
        errors = jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(loss)(logs, data))))
        return jnp.concatenate([jnp.exp(logs), jnp.exp(logs) * errors])

    return fit


def iminuit_fitter():
    import iminuit
    import numba

    @numba.njit
    def loss(shape, scale, time, event):
        total = 0.0
        for t, seen in zip(time, event):  # noqa: B905
            z = np.log(t / scale)
            total += np.exp(shape * z) - seen * (np.log(shape / scale) + (shape - 1) * z)
        return total

    def fit(time, event):
        minuit = iminuit.Minuit(lambda shape, scale: loss(shape, scale, time, event), 1.0, 1.0)
        minuit.errordef, minuit.limits = 0.5, [(1e-9, None)] * 2
        minuit.migrad().hesse()
        return [*minuit.values, *minuit.errors]

    return fit


def w1(count=10_000, rows=200):
    data = lifetimes(count, rows)
    vmapped, minuit = jax.jit(jax.vmap(optimistix_fitter())), iminuit_fitter()
    some = list(zip(data["time"], data["event"], strict=True))[: count // 10]
    contenders = {
        "jaxest": Contender(lambda: by_jaxest(data, batched=True)),
        "vmapped optimistix": Contender(lambda: vmapped(data)),
        "iminuit + numba": Contender(lambda: [minuit(*pair) for pair in some], 0.1),
    }
    return Workload(f"{count:,} censored Weibull fits, n = {rows:,}", contenders, 5e-3)


def one_fit():
    data = lifetimes(200)
    jax.block_until_ready(jax.jit(jnp.sin)(1.0))  # so that neither pays for starting JAX
    jitted, minuit = jax.jit(optimistix_fitter()), iminuit_fitter()
    contenders = {
        "jaxest": Contender(lambda: by_jaxest(data)),
        "jitted optimistix": Contender(lambda: jitted(data)),
        "iminuit + numba": Contender(lambda: minuit(data["time"], data["event"])),
    }
    return Workload("One censored Weibull fit, n = 200", contenders, 5e-3)


def w2(rows=500_000, size=40):
    import statsmodels.api as sm
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, size))
    y = 1.0 * (rng.random(rows) < 1 / (1 + np.exp(-x @ rng.normal(0, 2 / size**0.5, size))))

    def ours():
        fit = jx.mle(Logistic(beta=np.zeros(size)), {"x": x, "y": y})
        return np.append(fit.params["beta"], fit.se["beta"])

    def statsmodels():
        fit = sm.Logit(y, x, check_rank=False).fit(disp=0)
        return np.append(fit.params, fit.bse)

    def scikit(solver):
        model = LogisticRegression(C=np.inf, fit_intercept=False, solver=solver, tol=1e-8)
        return Contender(lambda: model.fit(x, y).coef_[0])

    contenders = {
        "jaxest": Contender(ours),
        "statsmodels": Contender(statsmodels),
        "scikit-learn newton-cholesky, no errors": scikit("newton-cholesky"),
        "scikit-learn lbfgs, no errors": scikit("lbfgs"),
    }
    return Workload(f"Logistic regression, {rows:,} x {size:,}", contenders)


def beta_mixtures(count, a, b):
    rng, shape, start = np.random.default_rng(0), (count, 1000), (0.4, 2.5, 3.5)
    x = np.where(rng.random(shape) < 0.5, rng.beta(1, b, shape), rng.beta(a, 1, shape))

    def ours():
        model = BetaMixture(pi=start[0], a=start[1], b=start[2])
        fit = jx.em(model, x, batched=True, progress=False)
        return fit.loglik + 0 * np.nan_to_num(fit.se["pi"])

    @jax.jit
    @jax.vmap
    def by_hand(x):
        log_x, log_rest = jnp.log(x), jnp.log1p(-x)

        def step(state):
            count, (pi, a, b), loglik, _ = state
            first = jnp.log((1 - pi) * a) + (a - 1) * log_x
            second = jnp.log(pi * b) + (b - 1) * log_rest
            total = jnp.logaddexp(first, second)
            w = jnp.exp(second - total)
            new = w.mean(), -(1 - w).sum() / ((1 - w) @ log_x), -w.sum() / (w @ log_rest)
            return count + 1, new, total.sum(), total.sum() - loglik

        running = lambda state: (state[3] > 1e-9) & (state[0] < 10_000)
        return jax.lax.while_loop(running, step, (0, start, -jnp.inf, jnp.inf))[2]

    def compare(ours, theirs):
        higher, lower = np.sum(ours > theirs + 1e-4), np.sum(ours < theirs - 1e-4)
        assert lower <= max(higher, count // 100)
        return f"likelihood equal in {count - higher - lower}, higher in {higher}, lower in {lower}"

    contenders = {"jaxest": Contender(ours), "vmap(while_loop) EM": Contender(lambda: by_hand(x))}
    return Workload(f"{count:,} Beta mixtures by EM, a = {a}, b = {b}", contenders, compare=compare)


def growth(title, small, large, batched):
    """The ratio is the cost of ten times the work."""
    sizes = {f"jaxest, {np.prod(shape):,} rows": lifetimes(*shape) for shape in (small, large)}
    run = lambda data: np.mean(np.atleast_2d(by_jaxest(data, batched))[:, :2], 0)
    contenders = {name: Contender(lambda data=data: run(data)) for name, data in sizes.items()}
    return Workload(title, contenders, 1e-2)


WORKLOADS = {
    "w1": w1,
    "w1_long": lambda: w1(300, 7_000),
    "one_fit": one_fit,
    "w2": w2,
    "w2_smaller": lambda: w2(430_000, 36),
    "p50": lambda: w2(20_000, 50),
    "p1000": lambda: w2(20_000, 1000),
    "w4": lambda: beta_mixtures(1000, 3, 5),
    "w4s": lambda: beta_mixtures(200, 2, 2),
    "rows": lambda: growth("Ten times the rows", (10**6,), (10**7,), False),
    "datasets": lambda: growth("Ten times the datasets", (10**4, 200), (10**5, 200), True),
}

# R's glmnet and pls. Its own arguments: the workload, and optionally glmnet's `thresh`.
suppressMessages({ library(glmnet); library(pls) })
control <- if (length(own) > 1) list(thresh = as.numeric(own[2]), maxit = 1e8) else list()

tuned_fits <- function(x, y) {
  penalised <- function(alpha) as.numeric(coef(cv.glmnet(x, y, alpha = alpha, nfolds = 5), s = "lambda.min"))
  components <- pcr(y ~ x, scale = TRUE, validation = "CV", segments = 5)
  slopes <- as.numeric(coef(components, ncomp = which.min(components$validation$PRESS))) / components$scale
  cbind(lm.fit(cbind(1, x), y)$coefficients, penalised(0), c(mean(y) - sum(colMeans(x) * slopes), slopes),
        penalised(1), penalised(0.5))
}

study <- function() {
  set.seed(0)
  for (resample in 1:500) { rows <- sample(length(y), replace = TRUE); tuned_fits(x[rows, ], y[rows]) }
  squares <- 0
  for (repetition in 1:10) {
    outer <- sample(fold)
    for (k in 1:10) {
      test <- outer == k
      squares <- squares + colSums((cbind(1, x[test, ]) %*% tuned_fits(x[!test, ], y[!test]) - y[test])^2)
    }
  }
  list(rmse = sqrt(squares / (10 * length(y))))
}

# glmnet divides its ridge term by the target's standard deviation, which this mix undoes.
path <- function(alpha, lower = -Inf) {
  fit <- cv.glmnet(x, y, alpha = alpha, lambda = thresholds / alpha, foldid = fold, lower.limits = lower, control = control)
  list(coef = as.numeric(coef(fit, s = "lambda.min"))[-1], setting = fit$lambda.min * alpha)
}
bounded_ols <- function() list(coef = as.numeric(glmnet(x, y, lambda = 0, lower.limits = 0)$beta), setting = 0)
work <- switch(own[1], study = study, lasso = function() path(1),
               bounded_ols = bounded_ols, bounded_lasso = function() path(1, 0),
               enet = function() path(1 / (1 + sqrt(mean((y - mean(y))^2)))))

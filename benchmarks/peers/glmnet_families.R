# glmnet for a binomial or Poisson target. Its own arguments: the penalty, and then the family or "study".
suppressMessages(library(glmnet))
alpha <- c(lasso = 1, enet = 0.5, ridge = 0)[[own[1]]]

study <- function() {
  set.seed(0)
  answers <- replicate(100, {
    rows <- sample(length(y), replace = TRUE)
    as.numeric(coef(cv.glmnet(x[rows, ], y[rows], family = "binomial", alpha = alpha, nfolds = 5), s = "lambda.min"))
  })
  list(spread = mean(apply(answers[-1, ], 1, sd)))
}

# The ridge grid starts where glmnet's own would.
path <- function() {
  fit <- cv.glmnet(x, y, family = own[2], alpha = alpha, lambda = thresholds / max(alpha, 1e-3), foldid = fold)
  answer <- as.numeric(coef(fit, s = "lambda.min"))
  list(coef = answer[-1], intercept = answer[1], setting = fit$lambda.min * if (alpha) alpha else 1)
}
work <- if (own[2] == "study") study else path

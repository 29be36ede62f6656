# R's fixest, on all cores, with errors clustered by the first factor.
suppressMessages(library(fixest))
setFixest_nthreads(0)
factors <- matrix(as.integer(read("factors")), nrow = length(y))
data <- data.frame(x, y = y, unit = factors[, 1], other = factors[, 2])
formula <- as.formula(paste("y ~", paste0("X", seq_len(ncol(x)), collapse = " + "), "| unit + other"))
work <- function() {
  fit <- feols(formula, data, cluster = ~unit, notes = FALSE)
  list(coef = unname(coef(fit)), se = unname(c(se(fit))))
}

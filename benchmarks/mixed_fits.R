# lme4's and glmmTMB's fits of some tables: Rscript mixed_fits.R JOBS.json RESULTS.json
#
# Each job has the path of a CSV file, a tool, a family, a formula and a number of repeats. Each
# result has the coefficients' estimates and standard errors, and the seconds of the quickest fit.

by_lme4 <- function(job, formula, table) {
  if (job$family == "normal") {
    return(lme4::lmer(formula, table))
  }
  # lme4 has quadrature for one random intercept alone, and otherwise Laplace's approximation.
  bars <- lme4::findbars(formula)
  nodes <- if (length(bars) == 1 && identical(bars[[1]][[2]], 1)) 25 else 1
  family <- if (job$family == "poisson") poisson() else binomial()
  lme4::glmer(formula, table, family, nAGQ = nodes)
}

by_glmmtmb <- function(job, formula, table) {
  family <- if (job$family == "poisson") poisson() else glmmTMB::nbinom2()
  glmmTMB::glmmTMB(formula, table, family, ziformula = if (is.null(job$zeros)) ~0 else ~1)
}

result_of <- function(job) {
  table <- read.csv(job$table, stringsAsFactors = TRUE)
  formula <- as.formula(job$formula)
  fitter <- if (job$tool == "lme4") by_lme4 else by_glmmtmb
  seconds <- Inf
  for (turn in seq_len(job$repeats)) {
    began <- Sys.time()
    fit <- suppressMessages(suppressWarnings(fitter(job, formula, table)))
    seconds <- min(seconds, as.numeric(Sys.time() - began, units = "secs"))
  }
  coefficients <- coef(summary(fit))
  if (job$tool == "glmmTMB") coefficients <- coefficients$cond
  list(estimates = coefficients[, 1], errors = coefficients[, 2], seconds = seconds)
}

paths <- commandArgs(trailingOnly = TRUE)
jsonlite::write_json(lapply(jsonlite::read_json(paths[1]), result_of), paths[2], digits = NA)
